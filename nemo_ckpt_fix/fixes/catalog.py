"""The one table of fixes: what each patches, behind which gate, with which wrapper."""

from ..errors import SettingsError
from ..patching import gates
from ..patching.engine import Engine, Patch
from ..settings import PREFIX, Settings, suggestion

APEX, ASYNC, SAVE, READER, REUSE, RESUME, EXIT, DCP, LOCAL, GUARD = FIXES = (
    "apex_state_dict",
    "filesystem_async",
    "dist_checkpointing",
    "reader",
    "plan_reuse",
    "resume",
    "finish_at_exit",
    "dcp",
    "local_checkpoints",
    "nccl_guard",
)
#: These sit on the training path, so they run only when asked for.
OPT_IN = frozenset({GUARD})

_MCORE = "megatron.core.dist_checkpointing"
_NVRX = "nvidia_resiliency_ext.checkpointing.async_ckpt"
_NVRX_LOCAL = "nvidia_resiliency_ext.checkpointing.local.ckpt_managers"
_TORCH = "torch.distributed.checkpoint"
_FSDP = "megatron.core.distributed.fsdp.src.megatron_fsdp"
_BRIDGE = "megatron.bridge.training"
_ADAPTERS, _DCP = f"{__package__}.megatron", f"{__package__}.dcp"
_TRAINING, _LOCAL_ADAPTER = f"{__package__}.training", f"{__package__}.local_checkpoints"
_APEX_ADAPTER, _GUARD_ADAPTER = f"{__package__}.apex", f"{__package__}.nccl_guard"


# A target that two fixes need is wrapped once, by whichever comes first.
def _async_package(package: str, queue: str) -> list[Patch]:
    """Megatron and nvidia-resiliency-ext each have a copy of the same three modules."""
    saver = f"{package}.state_dict_saver"
    return [
        Patch(ASYNC, f"{package}.filesystem_async", f"{_DCP}.async_writer", "gate", {
            "FileSystemWriterAsync.prepare_write_data": "prepare_write_data",
            "FileSystemWriterAsync.get_save_function_and_args": "get_save_function_and_args",
            "FileSystemWriterAsync.retrieve_write_results": "retrieve_write_results",
            "_get_write_results_queue?": "results_queue",
            "get_write_results_queue?": "results_queue",
            "mp?": "Multiprocessing",
        }),
        Patch(ASYNC, f"{package}.{queue}", f"{_DCP}.queue", "gate", {
            "AsyncCallsQueue.schedule_async_request": "schedule_async_request",
            "AsyncCallsQueue.close": "close",
            "AsyncCallsQueue.warmup_persistent_caller?": "warmup_persistent_caller",
        }),
        Patch(SAVE, f"{package}.{queue}", f"{_DCP}.queue", "gate", {
            "AsyncCallsQueue.maybe_finalize_async_calls": "maybe_finalize_async_calls",
            "AsyncRequest.execute_sync": "execute_sync",
        }),
        _host_torch(SAVE, f"{package}.{queue}", "HostFlags"),
        *(_host_torch(fix, saver, "HostFlags") for fix in (SAVE, DCP)),
        *(Patch(fix, saver, f"{_DCP}.save", "plan_gate", {
            "save_state_dict_async_plan": "async_plan",
            "save_state_dict_async_finalize": "async_finalize",
        }) for fix in (SAVE, DCP)),
    ]  # fmt: skip


def _framework(
    package: str, config: str, loading: dict[str, str], saving: dict[str, str]
) -> list[Patch]:
    """Megatron-Bridge's checkpointing began as a copy of Megatron-LM's."""
    config_module, _, config_class = f"{package}.{config}".rpartition(".")
    return [
        Patch(RESUME, f"{package}.checkpointing", f"{_TRAINING}.resume", "gate", {
            "load_checkpoint": "load_checkpoint",
            "_load_base_checkpoint?": "load_base_checkpoint",
            "_get_checkpoint_format?": "get_checkpoint_format",
            "read_metadata?": "read_metadata",
            "_get_non_persistent_iteration?": "non_persistent_iteration",
            **loading,
        }),
        Patch(RESUME, f"{package}.checkpointing", f"{_TRAINING}.small_files", "gate", {
            "save_checkpoint": "save_checkpoint",
            "open": "open_file",
            "torch?": "Torch",
            "shutil?": "Shutil",
            **saving,
        }),
        Patch(RESUME, f"{package}.checkpointing", f"{_TRAINING}.retention", None, {
            "cleanup_old_non_persistent_checkpoint?": "cleanup",
            "MultiStorageClientFeature?": "ClientFeature",
        }),
        Patch(REUSE, f"{package}.checkpointing", f"{_TRAINING}.uneven_shards", None, {
            "preprocess_fsdp_dtensor_state_dict?": "preprocess",
        }),
        Patch(RESUME, config_module, f"{_TRAINING}.small_files", None, {
            f"{config_class}.to_yaml?": "to_yaml",
        }),
    ]  # fmt: skip


def _host_torch(fix: str, module: str, proxy: str) -> Patch:
    return Patch(fix, module, f"{_ADAPTERS}.proxies", "gate", {"torch?": proxy})


_COLLECTIVES = (
    "allreduce", "allreduce_coalesced", "broadcast", "reduce", "gather", "scatter", "barrier",
    "allgather", "_allgather_base", "all_gather_single", "allgather_coalesced",
    "allgather_into_tensor_coalesced", "all_gather_single_coalesced",
    "reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single",
    "reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced",
    "alltoall", "alltoall_base", "all_to_all_single", "send", "recv",
)  # fmt: skip

PATCHES = (
    Patch(APEX, "apex.contrib.optimizers.distributed_fused_adam", _APEX_ADAPTER, "gate", {
        "DistributedFusedAdam._state_dict_v2": "state_dict_v2",
    }),
    Patch(SAVE, f"{_MCORE}.serialization", f"{_ADAPTERS}.save", "gate", {
        "save": "save",
        "next": "next_entry",
        "save_config": "save_config",
        "save_common?": "save_common",
        "_save_common_dict?": "save_common",
        "save_integrity_manifest?": "save_integrity_manifest",
    }),
    Patch(SAVE, f"{_MCORE}.serialization", f"{_ADAPTERS}.load", "gate", {
        "load": "load",
        "load_common_state_dict": "read",
        "load_tensors_metadata": "read",
        "load_sharded_metadata?": "read",
    }),
    # The package's own names matter only where another tool has wrapped them before us.
    Patch(SAVE, _MCORE, f"{_ADAPTERS}.save", "package_gate", {"save": "save"}),
    Patch(SAVE, _MCORE, f"{_ADAPTERS}.load", "gate", {"load": "load"}),
    Patch(SAVE, f"{_MCORE}.core", f"{_ADAPTERS}.load", "config_gate", {
        "maybe_load_config": "maybe_load_config",
    }),
    Patch(SAVE, f"{_MCORE}.strategies.common", f"{_ADAPTERS}.save", None, {
        "TorchCommonSaveStrategy.save_common?": "save_common",
    }),
    Patch(SAVE, f"{_MCORE}.strategies.torch", f"{_DCP}.save", "gate", {
        "checkpoint.state_dict_saver._save_state_dict": "save_state_dict",
    }),
    *(Patch(fix, f"{_MCORE}.strategies.torch", f"{_DCP}.load", "reader_gate", {
        "checkpoint.FileSystemReader.set_up_storage_reader": "set_up_storage_reader",
    }) for fix in (SAVE, READER)),
    Patch(REUSE, f"{_MCORE}.strategies.torch", f"{_ADAPTERS}.reuse", "gate", {
        "TorchDistSaveShardedStrategy.save": "save",
        "TorchDistSaveShardedStrategy.async_save": "save",
        "mcore_to_pyt_state_dict": "mcore_to_pyt_state_dict",
        "MCoreSavePlanner.create_global_plan": "create_global_plan",
    }),
    Patch(REUSE, f"{_MCORE}.validation", f"{_ADAPTERS}.reuse", None, {
        "determine_global_metadata?": "determine_global_metadata",
    }),
    Patch(REUSE, f"{_MCORE}.strategies.fully_parallel", f"{_ADAPTERS}.reuse", None, {
        "determine_main_replica_uniform_distribution?": "determine_distribution",
    }),
    Patch(REUSE, f"{_FSDP}.uneven_dtensor", f"{_TRAINING}.uneven_shards", None, {
        "gather_and_compute_chunk_metadata?": "chunk_metadata",
    }),
    Patch(SAVE, "nemo.lightning.io.pl", f"{_TRAINING}.nemo_io", None, {
        "MegatronCheckpointIO.save_checkpoint?": "save_checkpoint",
    }),
    _host_torch(SAVE, f"{_MCORE}.serialization", "CommitAtBarrier"),
    _host_torch(SAVE, f"{_MCORE}.strategies.common", "SaveByStream"),
    Patch(DCP, _TORCH, f"{_DCP}.save", "gate", {
        "state_dict_saver._save_state_dict": "save_state_dict",
    }),
    Patch(DCP, _TORCH, f"{_DCP}.ordering", "gate", {
        "state_dict_saver.save": "save",
        "state_dict_saver.async_save": "async_save",
        "save": "save",
        "async_save": "async_save",
    }),
    Patch(DCP, _TORCH, f"{_DCP}.load", "gate", {
        "state_dict_loader._load_state_dict": "load_state_dict",
        "FileSystemReader.set_up_storage_reader": "set_up_storage_reader",
    }),
    *_async_package(f"{_MCORE}.strategies", "async_utils"),
    *_async_package(_NVRX, "core"),
    Patch(LOCAL, f"{_NVRX_LOCAL}.base_manager", _LOCAL_ADAPTER, "gate", {
        "BaseCheckpointManager.save": "save",
    }),
    Patch(LOCAL, f"{_NVRX_LOCAL}.local_manager", _LOCAL_ADAPTER, "manager_gate", {
        "LocalCheckpointManager.find_latest": "find_latest",
        "LocalCheckpointManager.load": "load",
        "LocalCheckpointManager._my_ckpt_ids": "my_ckpt_ids",
        "torch": "SealingTorch",
    }),
    Patch(EXIT, _TORCH, f"{_DCP}.shutdown", "gate", {
        "state_dict_saver.dist.destroy_process_group": "destroy_process_group",
    }),
    *_framework("megatron.training", "config.container.ConfigContainerBase", {
        "load_args_from_checkpoint?": "load_checkpoint",
        "_resolve_load_iteration?": "resolve_iteration",
    }, {"open_file?": "open_file", "maybe_msc?": "Opener"}),
    *_framework(_BRIDGE, "utils.config_utils._ConfigContainerBase", {
        "_resolve_checkpoint_iteration?": "resolve_iteration",
    }, {}),
    Patch(RESUME, f"{_BRIDGE}.setup", f"{_TRAINING}.resume", "setup_gate", {"setup": "setup"}),
    Patch(EXIT, f"{_BRIDGE}.pretrain", f"{_DCP}.shutdown", None, {
        "_abort_async_checkpoint_worker?": "before_abort",
    }),
    Patch(RESUME, "megatron.post_training.checkpointing", f"{_TRAINING}.modelopt", None, {
        "get_sharded_load_dir?": "get_sharded_load_dir",
    }),
    Patch(RESUME, f"{_BRIDGE}.post_training.checkpointing", f"{_TRAINING}.modelopt", None, {
        "_get_modelopt_checkpoint_path?": "get_modelopt_checkpoint_path",
    }),
    Patch(RESUME, "verl.utils.checkpoint.checkpoint_manager", f"{_TRAINING}.rl", "verl_gate", {
        "find_latest_ckpt_path": "find_latest_ckpt_path",
    }),
    Patch(RESUME, "nemo_rl.utils.checkpoint", f"{_TRAINING}.rl", "nemo_rl_gate", {
        "CheckpointManager.get_latest_checkpoint_path": "get_latest_checkpoint_path",
    }),
    Patch(RESUME, "nemo_rl.utils.checkpoint", f"{_TRAINING}.retention", "gate", {
        "CheckpointManager.remove_old_checkpoints": "remove_old_checkpoints",
        "shutil": "Shutil",
    }),
    Patch(RESUME, "nemo.lightning.resume", f"{_TRAINING}.nemo", "gate", {
        "AutoResume._find_trainer_ckpt_path?": "find_trainer_ckpt_path",
    }),
    Patch(RESUME, "nemo.utils.exp_manager", f"{_TRAINING}.nemo", "manager_gate", {
        "check_resume": "check_resume",
        "_filter_out_unfinished_checkpoints?": "filter_out_unfinished",
    }),
    Patch(RESUME, "nemo.core.connectors.save_restore_connector", f"{_TRAINING}.nemo_file", "gate", {
        "SaveRestoreConnector._make_nemo_file_from_folder": "make_nemo_file",
        "SaveRestoreConnector._unpack_nemo_file": "unpack_nemo_file",
    }),
    Patch(GUARD, "torch.distributed.distributed_c10d", _GUARD_ADAPTER, "gate", {
        f"ProcessGroup.{name}?": "guard" for name in _COLLECTIVES
    }),
)  # fmt: skip

ENGINE = Engine(PATCHES)
gates.upstream_packages.update(("megatron", "apex", "nvidia_resiliency_ext"))


def is_chosen(fix: str) -> bool:
    return ENGINE.is_chosen(fix)


def is_applied(fix: str) -> bool:
    return ENGINE.is_applied(fix)


def chosen(settings: Settings) -> frozenset[str]:
    """The fixes that the settings leave switched on."""
    enabled = (frozenset(FIXES) - OPT_IN) | _named("ENABLE", settings.enable)
    return enabled - _named("DISABLE", settings.disable)


def _named(variable: str, names: tuple[str, ...]) -> frozenset[str]:
    for name in names:
        if name not in (*FIXES, "all"):
            raise SettingsError(
                f"{PREFIX}{variable}: there is no fix named {name!r}.{suggestion(name, FIXES)}"
                f" Use all, or any of {', '.join(FIXES)}."
            )
    return frozenset(FIXES if "all" in names else names)
