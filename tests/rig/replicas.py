"""A multi-storage-client profile whose reads go to a replica first."""

import json

from rig import faults


def profile(folder):
    """The environment in which msc://store is such a profile."""

    def on_disk(name):
        (folder / name).mkdir(parents=True, exist_ok=True)
        return {"storage_provider": {"type": "file", "options": {"base_path": str(folder / name)}}}

    store = on_disk("store") | {"replicas": [{"replica_profile": "replica", "read_priority": 1}]}
    config = {"profiles": {"store": store, "replica": on_disk("replica")}}
    (folder / "msc.json").write_text(json.dumps(config))
    return {"MSC_CONFIG": str(folder / "msc.json")}


def count_downloads():
    """Count the bytes of the whole files that this process fetches from now on."""
    from multistorageclient.replica_manager import ReplicaManager

    fetched, download = faults.Counter(), ReplicaManager.download_from_replica_or_primary

    def counting(manager, path, *args):
        download(manager, path, *args)
        fetched.add(manager._storage_client.info(path).content_length)

    ReplicaManager.download_from_replica_or_primary = counting
    return fetched


def wait_for_copies():
    """Wait until the client has copied to the replica what it has read."""
    import multistorageclient as msc

    manager = msc.resolve_storage_client("msc://store/")[0]._delegate._replica_manager
    faults.wait_for(lambda: not manager._uploading_files)
