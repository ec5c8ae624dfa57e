"""`tripod devices`."""

from tripod import loop
from tripod.api import reports
from tripod.cli.options import JsonFlag
from tripod.cli.output import print_json, print_table
from tripod.supervisor import plan
from tripod.supervisor.inventory import discover
from tripod_backends.toolkit import size_text


def devices(as_json: JsonFlag = False) -> None:
    """List the devices that Tripod can see, and why a backend has none."""
    inventory = loop.run(discover())
    if as_json:
        print_json({"devices": [*map(reports.idle_device, inventory.devices)], "absent": inventory.absent})
        return
    auto = plan.choose(plan.Selection(devices=("auto",), fallback=()), inventory)
    roles = {d.id: "auto's fallback" for d in auto.fallback} | {d.id: "chosen by auto" for d in auto.primary}
    rows = [
        (each.id, each.kind, each.name, size_text(each.total_bytes), each.problem or roles.get(each.id, ""))
        for each in inventory.devices
    ]
    print_table(("device", "kind", "name", "memory", ""), rows)
    for backend, reason in inventory.absent.items():
        print(f"\nNo {backend} device: {reason}")
