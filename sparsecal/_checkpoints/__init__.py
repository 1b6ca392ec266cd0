"""Opening published checkpoints and adapters, in a precision and on a device."""
