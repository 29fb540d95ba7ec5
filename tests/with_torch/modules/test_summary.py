from types import SimpleNamespace

from nemo_ckpt_fix import log


def test_the_figures_at_exit(monkeypatch, logged):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(log, "time", SimpleNamespace(monotonic=lambda: clock.now))
    job = log.Summary()
    clock.now = 500
    job.note_load()
    # Called for at 560 and 700, and complete at 570 and 730: all since 560 was at risk until 730.
    for clock.now, total in ((570, 10), (730, 30)):
        job.note_save(2.5, total)
    clock.now = 800
    job.log()
    job.log()
    assert logged == ["summary: saves=2 pause=5.00s job=800s share=0.62% longest_unsaved=170s"]
