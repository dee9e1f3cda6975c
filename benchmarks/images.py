"""The first token of a question about an image, and of a follow-up, on SmolVLM."""

import io

from PIL import Image

from benchmarks.harness import Result
from benchmarks.material import THREADS
from tests.support import trained
from turnchain import Model


def picture(number):
    image = Image.effect_mandelbrot((640, 480), (-2 + number / 10, -1.2, 1, 1.2), 60).convert("RGB")
    image.save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def run(report):
    report.section("A follow-up about an image, on SmolVLM")
    files = {"model_path": trained.path("smolvlm"), "mmproj_path": trained.projector_path("smolvlm")}
    first, follow_up = Result([]), Result([])
    with Model(**files, n_ctx=4096, n_threads=THREADS, max_tokens=24, temperature=0, prepare=False) as model:
        model.generate("Hi", max_tokens=1)
        for number in range(report.size(5, 1)):
            reply = model.generate("What is in this picture?", images=[picture(number)])
            first.seconds.append(reply.receipt.timings["first_token_s"])
            follow_up.seconds.append(
                model.generate("Is it dark?", history=reply.history).receipt.timings["first_token_s"]
            )
    report.show("the first question", first)
    report.show("the follow-up", follow_up)
    report.ratio("A follow-up about an image against the first question", first.median, follow_up.median, 10)
