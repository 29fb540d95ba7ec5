"""The table of fixes: which of upstream's modules each one patches, and with which adapter."""

from ..errors import SettingsError
from ..patching.engine import Engine, Hook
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
_AUTOMODEL = "nemo_automodel.components.checkpoint"
_BRIDGE = "megatron.bridge.training"


def _hook(fix: str, module: str, patch: str) -> Hook:
    return Hook(fix, module, f"{__package__}.{patch}")


def _async_package(package: str, queue: str) -> list[Hook]:
    """List the hooks for async saves. Megatron and nvrx each have a copy of the same modules."""
    saver = f"{package}.state_dict_saver"
    return [
        _hook(ASYNC, f"{package}.filesystem_async", "dcp.async_saves:WRITER"),
        _hook(ASYNC, f"{package}.{queue}", "dcp.async_saves:SCHEDULING"),
        _hook(SAVE, f"{package}.{queue}", "dcp.async_saves:POLLING"),
        _hook(SAVE, f"{package}.{queue}", "dcp.async_saves:HOST_FLAGS"),
        _hook(SAVE, saver, "dcp.async_saves:HOST_FLAGS"),
        _hook(DCP, saver, "dcp.async_saves:HOST_FLAGS"),
        _hook(SAVE, saver, "dcp.async_saves:PLANNING"),
        _hook(DCP, saver, "dcp.async_saves:PLANNING"),
    ]


def _training_package(package: str, framework: str) -> list[Hook]:
    """List the hooks for Megatron-LM, or for Bridge, whose checkpointing began as a copy of it."""
    module = f"{package}.checkpointing"
    return [
        _hook(RESUME, module, f"training.resume:{framework}"),
        _hook(RESUME, module, f"training.small_files:{framework}"),
        _hook(RESUME, module, "training.retention:MEGATRON"),
        _hook(REUSE, module, "training.uneven_shards:PREPROCESSING"),
    ]


# A function that two fixes need is wrapped once, by whichever comes first.
HOOKS = (
    _hook(APEX, "apex.contrib.optimizers.distributed_fused_adam", "apex:OPTIMIZER"),
    _hook(SAVE, f"{_MCORE}.serialization", "megatron.save:SERIALIZATION"),
    _hook(SAVE, f"{_MCORE}.serialization", "megatron.load:SERIALIZATION"),
    # The package's own names matter only where another tool has wrapped them before us.
    _hook(SAVE, _MCORE, "megatron.save:PACKAGE"),
    _hook(SAVE, _MCORE, "megatron.load:PACKAGE"),
    _hook(SAVE, f"{_MCORE}.core", "megatron.load:CORE"),
    _hook(SAVE, f"{_MCORE}.strategies.common", "megatron.save:COMMON_STRATEGY"),
    _hook(SAVE, f"{_MCORE}.strategies.torch", "dcp.save:IN_MEGATRON"),
    _hook(SAVE, f"{_MCORE}.strategies.torch", "dcp.load:IN_MEGATRON"),
    _hook(READER, f"{_MCORE}.strategies.torch", "dcp.load:IN_MEGATRON"),
    _hook(REUSE, f"{_MCORE}.strategies.torch", "megatron.plans:TORCH_STRATEGY"),
    _hook(REUSE, f"{_MCORE}.validation", "megatron.plans:VALIDATION"),
    _hook(REUSE, f"{_MCORE}.strategies.fully_parallel", "megatron.plans:FULLY_PARALLEL"),
    _hook(REUSE, f"{_FSDP}.uneven_dtensor", "training.uneven_shards:OFFSETS"),
    _hook(SAVE, "nemo.lightning.io.pl", "training.nemo_io:CHECKPOINT_IO"),
    _hook(SAVE, f"{_MCORE}.serialization", "megatron.save:TORCH_IN_SERIALIZATION"),
    _hook(SAVE, f"{_MCORE}.strategies.common", "megatron.save:TORCH_IN_COMMON_STRATEGY"),
    _hook(DCP, _TORCH, "dcp.save:SAVING"),
    _hook(DCP, _TORCH, "dcp.save:ORDERING"),
    _hook(DCP, _TORCH, "dcp.load:LOADING"),
    *_async_package(f"{_MCORE}.strategies", "async_utils"),
    *_async_package(_NVRX, "core"),
    _hook(LOCAL, f"{_NVRX_LOCAL}.base_manager", "local_checkpoints:BASE_MANAGER"),
    _hook(LOCAL, f"{_NVRX_LOCAL}.local_manager", "local_checkpoints:LOCAL_MANAGER"),
    _hook(EXIT, _TORCH, "dcp.shutdown:TORCH"),
    *_training_package("megatron.training", "MEGATRON_LM"),
    _hook(RESUME, "megatron.training.config.container", "training.small_files:MEGATRON_LM_CONFIG"),
    *_training_package(_BRIDGE, "BRIDGE"),
    _hook(RESUME, f"{_BRIDGE}.utils.config_utils", "training.small_files:BRIDGE_CONFIG"),
    _hook(RESUME, f"{_BRIDGE}.setup", "training.resume:BRIDGE_SETUP"),
    _hook(EXIT, f"{_BRIDGE}.pretrain", "dcp.shutdown:BRIDGE"),
    _hook(RESUME, "megatron.post_training.checkpointing", "training.modelopt:MEGATRON_LM"),
    _hook(RESUME, f"{_BRIDGE}.post_training.checkpointing", "training.modelopt:BRIDGE"),
    _hook(RESUME, "verl.utils.checkpoint.checkpoint_manager", "training.rl:VERL"),
    _hook(RESUME, "nemo_rl.utils.checkpoint", "training.rl:NEMO_RL"),
    _hook(RESUME, "nemo_rl.utils.checkpoint", "training.retention:NEMO_RL"),
    _hook(RESUME, "nemo.lightning.resume", "training.nemo:AUTO_RESUME"),
    _hook(RESUME, "nemo.utils.exp_manager", "training.nemo:EXP_MANAGER"),
    _hook(RESUME, "nemo.core.connectors.save_restore_connector", "training.nemo_file:CONNECTOR"),
    _hook(RESUME, f"{_AUTOMODEL}.utils", "training.trainers:AUTOMODEL_LOOKUP"),
    _hook(RESUME, f"{_AUTOMODEL}.lifecycle", "training.trainers:AUTOMODEL_LIFECYCLE"),
    _hook(RESUME, "nemo_automodel.recipes.base_recipe", "training.trainers:AUTOMODEL_RECIPE"),
    _hook(RESUME, "torchtitan.components.checkpointer.base", "training.trainers:TORCHTITAN"),
    _hook(RESUME, "transformers.trainer_utils", "training.trainers:TRAINER_UTILS"),
    _hook(RESUME, "transformers.trainer", "training.trainers:TRAINER"),
    _hook(GUARD, "torch.distributed.distributed_c10d", "nccl_guard:PROCESS_GROUP"),
)

ENGINE = Engine(HOOKS)


def chosen(settings: Settings) -> frozenset[str]:
    """Return the fixes that the settings leave switched on."""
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
