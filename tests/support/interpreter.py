"""Triton's interpreter, with less of its time spent on patching itself."""

import os


def patch_once_a_launch():
    """It patches all of `triton.language` again at each call of a device function."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        return
    from triton.runtime import interpreter

    patch, restore = interpreter._patch_lang, interpreter._LangPatchScope.restore
    patched = set()

    def patch_once(function):
        if function.__module__ in patched:
            return None  # only a launch keeps the result, and a launch finds nothing patched
        patched.add(function.__module__)
        return patch(function)

    def restore_and_forget(scope):
        patched.clear()
        restore(scope)

    interpreter._patch_lang, interpreter._LangPatchScope.restore = patch_once, restore_and_forget
