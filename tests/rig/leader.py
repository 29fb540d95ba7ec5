"""The end of a save on a single rank: the calls to storage, in the order of clean_up.py."""

from nemo_ckpt_fix.storage import stock_names
from nemo_ckpt_fix.storage.commit import DataFiles


def clean_up(commit, old, new):
    files = DataFiles(commit.stage, commit.has_links)
    files.delete(sorted({*old, *commit.sweep([]).files}))
    if commit.may_take_stock_names:
        small_files = stock_names.small_files(commit)
        commit.stage.account_for("")
        files.link_to_stock_names(new)
        for name, data in small_files:
            commit.replace(name, data)
        files.delete(new)
    commit.end()


def abort(commit):
    if (garbage := commit.abort()) is not None:
        DataFiles(commit.stage, commit.has_links).delete(garbage.files)
        commit.end()
