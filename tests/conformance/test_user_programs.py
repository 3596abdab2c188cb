"""What users run as programs of their own: the examples, the guides, and a run that is resumed."""

import textwrap

from support import assert_example_learns, output_of, run_page

RESUME = """
    import sys
    from ampbridge import DynamicScale, Policy, optim
    from ampbridge.backend.discovery import plugins
    from ampbridge.conformance.harness import Harness, batches

    backend, mode, resuming = sys.argv[1], sys.argv[2], sys.argv[3] == "resume"
    policy = Policy("float16", level="O2", loss_scale=DynamicScale(256, growth_interval=2), accumulate=3)
    with plugins().workloads[backend].kit(mode) as kit:
        harness = Harness(kit)
        for name, optimizer in {"neutral": optim.AdamW(0.01), "native": harness.native("adamw", 0.01)}.items():
            run = harness.network(policy, optimizer, seed=int(resuming))
            for step, batch in enumerate(batches(20, overflows=[4, 11])):
                if step == 10:
                    (run.amp.load if resuming else run.amp.save)(name)
                if step >= 10:
                    print(run.run(*batch))
                elif not resuming:
                    run.run(*batch)
            print({key: value.tobytes().hex() for key, value in run.amp.state_dict().items() if key != "header"})
"""


def test_the_example_learns(ampbridge_eager_mode):
    assert_example_learns(f"train_{ampbridge_eager_mode[0]}.py")


def test_the_guide_runs(ampbridge_eager_mode, tmp_path):
    run_page(f"docs/{ampbridge_eager_mode[0]}.md", tmp_path)


def test_a_new_process_resumes_in_mid_window(ampbridge_eager_mode, tmp_path):
    unbroken, resumed = (
        output_of("-c", textwrap.dedent(RESUME), *ampbridge_eager_mode, role, cwd=tmp_path)
        for role in ("save", "resume")
    )
    assert unbroken.count("applied=True") == 4
    assert unbroken == resumed
