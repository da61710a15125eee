"""The companion: a second process that feeds trackers and sends notifications.

It outlives the training process, so it can still deliver the last reports and announce a crash.
It also keeps the SDKs from slowing the training with their imports and their use of the GIL.
"""
