"""Makes the upstream code of this process into a later release's, with a new keyword everywhere.

Each function that we wrap, or stand in for, takes `future`, and upstream's own calls pass it.
"""

import ast
import gc
import sys
from pathlib import Path
from types import CodeType, FunctionType

from nemo_ckpt_fix.fixes import catalog

_PACKAGES = (
    "megatron.core.dist_checkpointing",
    "nvidia_resiliency_ext.checkpointing.async_ckpt",
    "torch.distributed.checkpoint.filesystem",
    "torch.distributed.checkpoint.default_planner",
    "torch.distributed.checkpoint.state_dict_loader",
    "torch.distributed.checkpoint.state_dict_saver",
)
#: Ours take the place of these, and so upstream's are not called.
REPLACED = {
    "is_current_async_call_done", "schedule_async_call", "write_data", "get_write_results_queue",
    "_get_write_results_queue",
}  # fmt: skip
_WRAPPED = (
    {
        target.name.rpartition(".")[2]
        for hook in catalog.HOOKS
        if hook.module.startswith((*_PACKAGES, "torch.distributed.checkpoint"))
        for target in hook.load_patch().targets
        if target.name != "next"
    }
    | REPLACED
    | {"read_data", "read_metadata", "finish"}
)
#: Also the names of what is not upstream's.
_AMBIGUOUS = {"save", "load", "close", "destroy_process_group"}

#: The functions that have been given the keyword.
received = set()


class _AddKeyword(ast.NodeTransformer):
    def visit_FunctionDef(self, node):
        self.generic_visit(node)
        if node.name in _WRAPPED:
            node.args.kwonlyargs.append(ast.arg("future"))
            node.args.kw_defaults.append(ast.Constant(None))
            note = f"future and __import__('rig.future').future.received.add({node.name!r})"
            node.body.insert(1 if ast.get_docstring(node) else 0, ast.parse(note).body[0])
        return node

    def visit_Call(self, node):
        self.generic_visit(node)
        *owner, name = ast.unparse(node.func).split(".")
        of_a_strategy = "".join(owner).endswith("strategy")
        if name in _WRAPPED and (name not in _AMBIGUOUS or of_a_strategy):
            node.keywords.append(ast.keyword("future", ast.Constant(True)))
        return node


def _key(code):
    return code.co_filename, code.co_firstlineno, code.co_name


def _all_code(code):
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _all_code(each)


def add_keywords():
    """In a forked process: it cannot be undone."""
    new = {}
    for name, module in list(sys.modules.items()):
        if name.startswith(_PACKAGES) and str(getattr(module, "__file__", "")).endswith(".py"):
            tree = _AddKeyword().visit(ast.parse(Path(module.__file__).read_text()))
            whole = compile(ast.fix_missing_locations(tree), module.__file__, "exec")
            new |= {_key(code): code for code in _all_code(whole) if "<" not in code.co_name}
    gc.unfreeze()
    for each in gc.get_objects():
        if type(each) is FunctionType and (code := new.get(_key(each.__code__))):
            each.__code__ = code
            if code.co_name in _WRAPPED:
                each.__kwdefaults__ = {**(each.__kwdefaults__ or {}), "future": None}
