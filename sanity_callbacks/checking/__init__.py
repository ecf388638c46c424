"""What a rule is written against: the registry, its view of a step, the adapter protocol and shared wording."""
