"""The save transaction and the load, among all ranks. Knows neither Megatron nor its writers."""
