"""Stands in for Apex on the CPU: its layout of state, and a plain gather. It does not optimize.

tests/with_apex runs the same tests on real Apex where there is a GPU.
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist

KEYS = {"param": "params_shard", "exp_avg": "exp_avg_shard", "exp_avg_sq": "exp_avg_sq_shard"}


class DistributedFusedAdam(torch.optim.Optimizer):
    @dataclass
    class ParameterFragment:
        param_group_id: int
        param_id: int
        param_range: tuple
        bucket_range: tuple

    class StateBucket:
        def __init__(self, shard_size, dtype, stored, remainders):
            self.shard_size, self.fragments, self.filled_size = shard_size, [], 0
            self.params_shard = torch.zeros(shard_size, dtype=dtype) if stored else None
            self.param_remainders_shard = torch.zeros(shard_size).short() if remainders else None
            self.exp_avg_shard = torch.zeros(shard_size, dtype=dtype)
            self.exp_avg_sq_shard = torch.zeros(shard_size, dtype=dtype)

    def __init__(
        self, params, dtype=torch.float32, distributed_process_group=None, bucket_cap_mb=100,
        store_params=True, store_param_remainders=False, with_scaled_states=False, **_,
    ):  # fmt: skip
        super().__init__(params, {"lr": 1e-3})
        self.dtype, self.device, self.with_scaled_states = dtype, "cpu", with_scaled_states
        self.distributed_process_group = distributed_process_group or dist.group.WORLD
        self._size = self.distributed_process_group.size()
        self._shard_size = int(bucket_cap_mb * 2**18 / self._size)
        self._kind, self._placed, self._state_scales = (
            (store_params, store_param_remainders),
            {},
            {},
        )
        self.state["buckets"], self.state["step"] = [], 0

    def parameter(self, fragment):
        return self.param_groups[fragment.param_group_id]["params"][fragment.param_id]

    def init_params_bucket(self, params, **_):
        """A bucket just large enough, which stores its parameters."""
        size = sum(param.numel() + 32 for param in params) // self._size + 1
        self.state["buckets"].append(self.StateBucket(size, self.dtype, True, False))
        self.init_params(params)
        self.state["buckets"][-1].filled_size = size * self._size

    def init_params(self, only=None):
        buckets = self.state["buckets"]
        for group_id, group in enumerate(self.param_groups):
            for param_id, param in enumerate(group["params"]):
                if param in self._placed or not (only is None or any(param is p for p in only)):
                    continue
                self._placed[param] = done = 0
                while done < param.numel():
                    start = -(-buckets[-1].filled_size // 32) * 32 if buckets else 0
                    room = buckets[-1].shard_size * self._size - start if buckets else 0
                    if room <= 0:
                        buckets.append(self.StateBucket(self._shard_size, self.dtype, *self._kind))
                        continue
                    count = min(room, param.numel() - done)
                    ranges = (done, done + count), (start, start + count)
                    buckets[-1].fragments.append(
                        self.ParameterFragment(group_id, param_id, *ranges)
                    )
                    buckets[-1].filled_size, done = start + count, done + count
                    scales = {key: torch.rand(1) for key in KEYS}
                    self._state_scales[group_id, param_id, len(buckets) - 1] = scales

    def param_sync(self):
        """Parameters are always up to date here."""

    def step(self):
        self.init_params()
        self.state["step"] += 1
        for bucket in self.state["buckets"]:
            for shard in filter(torch.is_tensor, vars(bucket).values()):
                shard.normal_() if shard.is_floating_point() else shard.random_(-32768, 32768)

    def state_dict(self, *, state_dict_format=2, gather_on_root=None):
        state = self._state_dict_v2() if state_dict_format == 2 else super().state_dict()
        return {**state, "format": state_dict_format}

    def _own_parts(self, bucket):
        """Each fragment, and where this rank's part of it is in the shard and in the parameter."""
        base = bucket.shard_size * self.distributed_process_group.rank()
        for fragment in bucket.fragments:
            positions = torch.arange(*fragment.bucket_range)
            mine = (positions >= base) & (positions < base + bucket.shard_size)
            yield fragment, positions[mine] - base, torch.arange(*fragment.param_range)[mine]

    def _index(self, state_dict, fragment):
        return state_dict["param_groups"][fragment.param_group_id]["params"][fragment.param_id]

    @torch.no_grad()
    def _state_dict_v2(self):
        self.init_params()
        result = super().state_dict()
        result["state"] = {"step": self.state["step"]}
        dtype = torch.float32 if self.with_scaled_states else self.dtype
        for index, param in enumerate(p for group in self.param_groups for p in group["params"]):
            result["state"][index] = {key: torch.zeros_like(param, dtype=dtype) for key in KEYS}
        for bucket_id, bucket in enumerate(self.state["buckets"]):
            for key, name in KEYS.items():
                own = torch.zeros(bucket.shard_size, dtype=dtype)
                for fragment, in_shard, in_param in self._own_parts(bucket):
                    stored, model = getattr(bucket, name), self.parameter(fragment).flatten()
                    own[in_shard] = (model[in_param] if stored is None else stored[in_shard]).to(
                        dtype
                    )
                    if stored is None and bucket.param_remainders_shard is not None:
                        low = bucket.param_remainders_shard[in_shard]
                        high = model[in_param].view(torch.int16) - (low < 0).short()
                        own[in_shard] = torch.stack([low, high], 1).view(torch.float32).flatten()
                    if self.with_scaled_states:
                        whose = fragment.param_group_id, fragment.param_id, bucket_id
                        own[in_shard] *= self._state_scales[whose][key]
                parts = [torch.empty_like(own) for _ in range(self._size)]
                dist.all_gather(parts, own, self.distributed_process_group)
                for each in bucket.fragments:
                    out = result["state"][self._index(result, each)][key].view(-1)
                    out[slice(*each.param_range)] = torch.cat(parts)[slice(*each.bucket_range)]
        return result

    def load_state_dict(self, state_dict):
        self.init_params()
        self.state["step"] = state_dict["state"]["step"]
        for scales in self._state_scales.values():
            scales.update(dict.fromkeys(KEYS, torch.ones(1)))
        for bucket in self.state["buckets"]:
            for fragment, in_shard, in_param in self._own_parts(bucket):
                saved = state_dict["state"][self._index(state_dict, fragment)]
                for key, name in KEYS.items():
                    values = saved[key].flatten()[in_param]
                    if getattr(bucket, name) is not None:
                        getattr(bucket, name)[in_shard] = values.to(self.dtype)
                    elif bucket.param_remainders_shard is not None:
                        bucket.param_remainders_shard[in_shard] = values.view(torch.int16)[::2]
