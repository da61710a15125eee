"""Protecting a training loop: best weights, early stops, checkpoints and signal handling.

`Protector` (`protector.py`) is the public interface. It and the launchers are both built on
`Protection`, which works between the steps, and `RunSession`, which handles signals and the ending.
"""
