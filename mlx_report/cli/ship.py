"""`mlx_report ship`."""

import signal
import sys
from argparse import Namespace

from ..core.messages import UsageError
from ..evaluate.adapters import held_still
from ..evaluate.exam import Choice
from ..ship.destination import Destination
from ..ship.ship import ShipOptions, choose, ship
from ..views import as_json, model_card
from ..views import shipment as view


def main(args: Namespace) -> int:
    """Exits with 1 if the adapter has no gain, or the files keep too little of it."""
    if not 0 < args.keep <= 1:
        raise UsageError(f"--keep is a share, above 0 and at most 1, such as 0.95; not {args.keep}")
    options = ShipOptions(
        fuse=args.fuse or args.bits is not None,
        bits=args.bits,
        keep=args.keep,
        model=args.model,
        rows=Choice(data=args.data, split=args.split, examples=args.examples),
        trust_remote_code=args.trust_remote_code,
    )
    destination = Destination(args.output)
    usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:  # An exit, unlike the signal, removes the draft.
        with held_still(lambda: [choose(args.path)]) as (weights,):
            shipment = ship(weights, destination, options, model_card.write)
    finally:
        signal.signal(signal.SIGTERM, usual)
    if args.json:
        print(as_json.dumps(view.as_json(shipment, str(destination.path))))
    else:
        view.show_shipment(shipment, args.output)
    return int(shipment.outcome in ("no_gain", "falls_short"))
