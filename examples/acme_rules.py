"""A rule of a team's own: our images are in [0, 1]. To import this module is to turn it on."""

from sanity_callbacks.plugin import When, on_step, register, span

PIXEL_RANGE = register(
    "acme/pixel-range", "An image is outside [0, 1].", "Our models are trained on pixels divided by 255."
)


@on_step(When.START, codes=PIXEL_RANGE)
def check_pixels(step):
    for name, tensor in step.tensors.items():
        if tensor.ndim == 4 and tensor.shape[1] == 3:
            pixels = span(tensor)
            if pixels.low < 0 or pixels.high > 1:
                message = f"`{name}` spans {pixels}, but our images are in [0, 1]"
                yield step.finding(PIXEL_RANGE, None, message, "divide by 255 in the dataset")
