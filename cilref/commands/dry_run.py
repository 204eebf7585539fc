from cilref.commands.capacity import dry_run as report

__all__ = ["report"]
