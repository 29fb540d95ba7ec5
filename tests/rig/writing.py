"""Runs the writer on plain tensors, without Megatron."""

from nemo_ckpt_fix.storage.paths import locate
from nemo_ckpt_fix.transfer import segments
from nemo_ckpt_fix.transfer.writer import WriteJob


def job_of(folder, items, files=1):
    shares = segments.partition([segments.piece_of(*each) for each in enumerate(items)], files)
    named = {f"{index}.distcp": segments.cut(share) for index, share in enumerate(shares) if share}
    return WriteJob(locate(folder), named, exclusive=True)


def records_of(job, folder):
    """Run the job. Returns each item's record, having checked that they fill the files."""
    job.start()
    job.finish(60)
    locations = job.result().locations
    data = {name: (folder / name).read_bytes() for name in {each.file for each in locations}}
    assert sum(map(len, data.values())) == sum(each.length for each in locations)
    return [data[file][offset : offset + length] for _, file, offset, length in sorted(locations)]
