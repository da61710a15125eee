"""`mlx_report ship`."""

import signal
import sys
from argparse import Namespace

from ..core.messages import UsageError
from ..evaluation.adapters import held_still
from ..shipping.choosing import candidates_at
from ..shipping.destination import Destination
from ..shipping.ship import ShipOptions, ship
from ..system.awake import staying_awake
from ..views import as_json, model_card
from ..views import shipment as view
from .evaluate import examining, examining_flags


@staying_awake()
def main(args: Namespace) -> int:
    """Exits with 1 if the adapter has no gain, or the files keep too little of it."""
    if not 0 < args.keep <= 1:
        raise UsageError(f"--keep is a share, above 0 and at most 1, such as 0.95; not {args.keep}")
    if args.dequantize and args.bits is not None:
        raise UsageError("--dequantize leaves no layer quantized, so it takes no --bits")
    if args.gguf and (args.dequantize or args.bits is not None):
        raise UsageError(
            "--gguf has types of its own, such as Q8_0, and takes no other form's flags"
        )
    if args.llama_cpp and not args.gguf:
        raise UsageError("--llama-cpp needs --gguf")
    options = ShipOptions(
        fuse=args.fuse or args.dequantize or args.bits is not None,
        bits=args.bits,
        dequantize=args.dequantize,
        gguf=args.gguf.upper() if isinstance(args.gguf, str) else bool(args.gguf),
        llama_cpp=args.llama_cpp,
        keep=args.keep,
        examining=examining(args),
    )
    destination = Destination(args.output)
    usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:  # An exit, unlike the signal, removes the draft.
        with held_still(lambda: candidates_at(args.path)) as adapters:
            shipment = ship(adapters, destination, options, model_card.write)
    finally:
        signal.signal(signal.SIGTERM, usual)
    if args.json:
        print(as_json.dumps(view.as_json(shipment, str(destination.path))))
    else:
        view.show_shipment(shipment, args.output, examining_flags(args))
    return int(shipment.outcome in ("no_gain", "falls_short"))
