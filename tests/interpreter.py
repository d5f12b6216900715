"""Makes Triton's interpreter several times as fast, without a change to what it computes."""

from dataclasses import replace


def speed_up_interpreter():
    from triton.runtime import interpreter

    # It tests every integer sum for overflow, and then drops the answer unless it is debugging.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It swaps the whole of `tl` for NumPy again at every call of a device function.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(self, *arguments, **options):
        patched.clear()
        return launch(self, *arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
