"""Ranks reach each new kernel together, and on a cold cache every one of them would compile it."""

import fcntl
from functools import partial, wraps

from wrapt import register_post_import_hook

_CACHED_COMPILERS = {"pytriton_ops.runtime.disk_cache": "read_or_build", "triton": "compile"}


def compile_in_turns(lock_path):
    """The first rank compiles, and the others then find its result on disk. It imports nothing."""
    for module, name in _CACHED_COMPILERS.items():
        register_post_import_hook(partial(_put_under_lock, lock_path, name), module)


def _put_under_lock(lock_path, name, module):
    compile_or_read = getattr(module, name)

    @wraps(compile_or_read)
    def in_turn(*args, **kwargs):
        with open(lock_path, "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return compile_or_read(*args, **kwargs)

    setattr(module, name, in_turn)
