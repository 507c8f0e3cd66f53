"""What the arrays can fail at. Each ends the job, with this text."""


class DataError(Exception):
    pass


def undefined_sum(label: str, dtype: str) -> DataError:
    if "int" in dtype:
        wider = "float64" if "64" in dtype else "int64"
        text = f"{label} would wrap, as a sum does not fit {dtype}. Declare it as {wider}, "
        return DataError(text + "or overwrite it with assign or put.")
    return DataError(
        f"{label} would become NaN, as an infinity was replaced or met its opposite, and no change "
        "can express that. Set it with assign, or declare a bound with reduce='min' or 'max'. If "
        "the training has diverged, lower the learning rate; check_finite=True names the worker."
    )
