"""The writing side: `Reporter`, its presets, chains of reporters, and the live run."""
