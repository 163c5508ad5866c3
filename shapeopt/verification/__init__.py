"""Whether two models agree: comparison, decisions, faint faults, cutting."""
