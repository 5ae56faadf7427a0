"""The first thing to run on a GPU: does the fast path agree on photos, and how fast is it?

    python -m benchmarks.offline prepare PHOTOS
    python -m benchmarks.speed.headline

It reads only what was prepared, and ends within four minutes. The cases that matter most come
first, and each is printed and stored as it ends.
"""

from dataclasses import replace
from functools import partial

from benchmarks.jobs import Jobs, parser_for
from benchmarks.offline import PHOTOS, PRETRAINED
from benchmarks.speed.agreement import CHECKS, run_check
from benchmarks.speed.cases import HEADLINE_MODELS, all_selected_at_batch_one, cases
from benchmarks.speed.photos import time_on_photos
from benchmarks.speed.setting import Setting
from benchmarks.speed.steps import time_steps

SECONDS, SECONDS_EACH = 220, 75


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rehearse", action="store_true", help="small sizes, and no time limit")
    args = parser.parse_args()

    pretrained = tuple(f"local-dir:{folder}" for folder in PRETRAINED.values())
    check = replace(CHECKS["defaults"], models=pretrained)
    models, batch, setting = HEADLINE_MODELS, 64, Setting()
    limits = {"seconds": SECONDS, "each": SECONDS_EACH}
    if args.rehearse:
        check = replace(check, samples=40, batch_size=16, image_size=128, noise=0.26)
        models, batch, setting = ("tiny", "resnet18"), 8, Setting(image_size=64, rounds=2, steps=2)
        limits = {}

    with Jobs(args.out, **limits) as jobs:
        run_check(jobs, PHOTOS, "the defaults", check)
        for case in cases(models, (batch, 1)):
            jobs.run(str(case), partial(time_steps, case, setting))
        # No pretrained ViT-B/16 fits in what is carried, so it selects as the small ViT did.
        for case in cases(pretrained[:1], [batch], ("sar", "deyo"), shares=()):
            row = jobs.run(f"{case}, on photos", partial(time_on_photos, PHOTOS, case, setting))
            for large in cases(models[:1], [batch], [case.method], tuple(row.get("shares", ()))):
                if large.shares:
                    jobs.run(f"{large}, selecting as above", partial(time_steps, large, setting))
        for case in all_selected_at_batch_one(cases(models)):
            jobs.run(str(case), partial(time_steps, case, setting))


if __name__ == "__main__":
    main()
