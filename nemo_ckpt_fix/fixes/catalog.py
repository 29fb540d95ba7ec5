"""The one table of fixes: what each patches, behind which gate, with which wrapper."""

from ..errors import SettingsError
from ..patching import gates
from ..patching.engine import Engine, Patch
from ..settings import PREFIX, Settings, suggestion

_APEX, _ASYNC, _SAVE, _READER, _REUSE, _RESUME, _EXIT, _LOCAL, _GUARD = FIXES = (
    "apex_state_dict",
    "filesystem_async",
    "dist_checkpointing",
    "reader",
    "plan_reuse",
    "resume",
    "finish_at_exit",
    "local_checkpoints",
    "nccl_guard",
)
#: These sit on the training path, so they run only when asked for.
OPT_IN = frozenset({_GUARD})

_MCORE = "megatron.core.dist_checkpointing"
_NVRX = "nvidia_resiliency_ext.checkpointing.async_ckpt"
_NVRX_LOCAL = "nvidia_resiliency_ext.checkpointing.local.ckpt_managers.base_manager"
_ADAPTERS = f"{__package__}.megatron"
_TRAINING = f"{__package__}.training"
_APEX_ADAPTER, _GUARD_ADAPTER = f"{__package__}.apex", f"{__package__}.nccl_guard"


def _async_package(package: str, queue: str) -> list[Patch]:
    """Megatron and nvidia-resiliency-ext each have a copy of the same three modules."""
    return [
        Patch(_ASYNC, f"{package}.filesystem_async", f"{_ADAPTERS}.writer", "gate", {
            "FileSystemWriterAsync.prepare_write_data": "prepare_write_data",
            "FileSystemWriterAsync.get_save_function_and_args": "get_save_function_and_args",
            "FileSystemWriterAsync.retrieve_write_results": "retrieve_write_results",
            "_get_write_results_queue?": "results_queue",
            "get_write_results_queue?": "results_queue",
        }),
        Patch(_ASYNC, f"{package}.filesystem_async", f"{_ADAPTERS}.third_party_job", None, {
            "mp?": "Multiprocessing",
        }),
        Patch(_ASYNC, f"{package}.{queue}", f"{_ADAPTERS}.queue", "gate", {
            "AsyncCallsQueue.schedule_async_request": "schedule_async_request",
            "AsyncCallsQueue.close": "close",
            "AsyncCallsQueue.warmup_persistent_caller?": "warmup_persistent_caller",
        }),
        Patch(_SAVE, f"{package}.{queue}", f"{_ADAPTERS}.queue", "gate", {
            "AsyncCallsQueue.maybe_finalize_async_calls": "maybe_finalize_async_calls",
            "AsyncRequest.execute_sync": "execute_sync",
        }),
        _host_torch(f"{package}.{queue}", "HostFlags"),
        _host_torch(f"{package}.state_dict_saver", "HostFlags"),
    ]  # fmt: skip


def _framework(
    package: str, config: str, loading: dict[str, str], saving: dict[str, str]
) -> list[Patch]:
    """Megatron-Bridge's checkpointing began as a copy of Megatron-LM's."""
    config_module, _, config_class = f"{package}.{config}".rpartition(".")
    return [
        Patch(_RESUME, f"{package}.checkpointing", f"{_TRAINING}.resume", "gate", {
            "load_checkpoint": "load_checkpoint",
            "_load_base_checkpoint?": "load_base_checkpoint",
            "read_metadata?": "read_metadata",
            **loading,
        }),
        Patch(_RESUME, f"{package}.checkpointing", f"{_TRAINING}.retention", "gate", {
            "save_checkpoint": "save_checkpoint",
            "open": "open_file",
            "torch?": "Torch",
            "shutil?": "Shutil",
            **saving,
        }),
        Patch(_RESUME, config_module, f"{_TRAINING}.retention", None, {
            f"{config_class}.to_yaml?": "to_yaml",
        }),
    ]  # fmt: skip


def _host_torch(module: str, proxy: str) -> Patch:
    return Patch(_SAVE, module, f"{_ADAPTERS}.proxies", "gate", {"torch?": proxy})


_COLLECTIVES = (
    "allreduce", "allreduce_coalesced", "broadcast", "reduce", "gather", "scatter", "barrier",
    "allgather", "_allgather_base", "all_gather_single", "allgather_coalesced",
    "allgather_into_tensor_coalesced", "all_gather_single_coalesced",
    "reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single",
    "reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced",
    "alltoall", "alltoall_base", "all_to_all_single", "send", "recv",
)  # fmt: skip

PATCHES = (
    Patch(_APEX, "apex.contrib.optimizers.distributed_fused_adam", _APEX_ADAPTER, "gate", {
        "DistributedFusedAdam._state_dict_v2": "state_dict_v2",
    }),
    Patch(_SAVE, f"{_MCORE}.serialization", f"{_ADAPTERS}.save", "gate", {
        "save": "save",
        "save_config": "save_config",
        "save_integrity_manifest?": "save_integrity_manifest",
    }),
    Patch(_SAVE, f"{_MCORE}.serialization", f"{_ADAPTERS}.load", "gate", {
        "load": "load",
        "load_common_state_dict": "read",
        "load_tensors_metadata": "read",
        "load_sharded_metadata?": "read",
    }),
    # The package's own names matter only where another tool has wrapped them before us.
    Patch(_SAVE, _MCORE, f"{_ADAPTERS}.save", "package_gate", {"save": "save"}),
    Patch(_SAVE, _MCORE, f"{_ADAPTERS}.load", "gate", {"load": "load"}),
    Patch(_SAVE, f"{_MCORE}.core", f"{_ADAPTERS}.load", "config_gate", {
        "maybe_load_config": "maybe_load_config",
    }),
    Patch(_SAVE, f"{_MCORE}.strategies.torch", f"{_ADAPTERS}.save", "strategy_gate", {
        "checkpoint.FileSystemWriter.storage_meta?": "storage_meta",
    }),
    Patch(_READER, f"{_MCORE}.strategies.torch", f"{_ADAPTERS}.reader", "gate", {
        "checkpoint.FileSystemReader.read_data": "read_data",
        "checkpoint.FileSystemReader.read_metadata": "read_metadata",
        "checkpoint.FileSystemReader.set_up_storage_reader": "set_up_storage_reader",
    }),
    # A target takes only the first of our wrappers, so this is for when that one is off.
    Patch(_SAVE, f"{_MCORE}.strategies.torch", f"{_ADAPTERS}.reader", "gate", {
        "checkpoint.FileSystemReader.read_data": "read_as_upstream",
    }),
    Patch(_ASYNC, f"{_MCORE}.strategies.torch", f"{_ADAPTERS}.sync_writer", "gate", {
        "_get_filesystem_writer?": "get_filesystem_writer",
        "TorchDistSaveShardedStrategy.save": "strategy_save",
    }),
    Patch(_REUSE, f"{_MCORE}.strategies.torch", f"{_ADAPTERS}.reuse", "gate", {
        "TorchDistSaveShardedStrategy.async_save": "async_save",
        "mcore_to_pyt_state_dict": "mcore_to_pyt_state_dict",
        "MCoreSavePlanner.create_global_plan": "create_global_plan",
    }),
    Patch(_REUSE, f"{_MCORE}.validation", f"{_ADAPTERS}.reuse", None, {
        "determine_global_metadata?": "determine_global_metadata",
    }),
    Patch(_REUSE, f"{_MCORE}.strategies.fully_parallel", f"{_ADAPTERS}.reuse", None, {
        "determine_main_replica_uniform_distribution?": "determine_distribution",
    }),
    _host_torch(f"{_MCORE}.serialization", "DurableSave"),
    _host_torch(f"{_MCORE}.strategies.common", "DurableSave"),
    *_async_package(f"{_MCORE}.strategies", "async_utils"),
    *_async_package(_NVRX, "core"),
    Patch(_LOCAL, _NVRX_LOCAL, f"{__package__}.local_checkpoints", "gate", {
        "BaseCheckpointManager.save": "save",
    }),
    Patch(_EXIT, f"{_MCORE}.serialization", f"{_ADAPTERS}.shutdown", "gate", {
        "torch.distributed.destroy_process_group": "destroy_process_group",
    }),
    *_framework("megatron.training", "config.container.ConfigContainerBase", {
        "load_args_from_checkpoint?": "load_checkpoint",
        "_resolve_load_iteration?": "resolve_iteration",
    }, {"open_file?": "open_file", "maybe_msc?": "Opener"}),
    *_framework("megatron.bridge.training", "utils.config_utils._ConfigContainerBase", {
        "_resolve_checkpoint_iteration?": "resolve_iteration",
        "_get_non_persistent_iteration?": "non_persistent_iteration",
    }, {"cleanup_old_non_persistent_checkpoint?": "cleanup"}),
    Patch(_RESUME, "nemo.lightning.resume", f"{_TRAINING}.nemo", "gate", {
        "AutoResume._find_trainer_ckpt_path?": "find_trainer_ckpt_path",
    }),
    Patch(_GUARD, "torch.distributed.distributed_c10d", _GUARD_ADAPTER, "gate", {
        f"ProcessGroup.{name}?": "guard" for name in _COLLECTIVES
    }),
)  # fmt: skip

ENGINE = Engine(PATCHES)
gates.upstream_packages.update(("megatron", "apex", "nvidia_resiliency_ext"))


def is_applied(fix: str) -> bool:
    return ENGINE.status()[fix].state == "applied"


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
