"""Each stage is a module whose `checks(run)` lists its checks."""

STAGES = (
    *("host", "contract", "architectures", "answers", "faults", "images", "variants"),
    *("engine-speed", "server-speed", "fronts"),
)
