"""What every command does first: open the inputs, plan, check that it fits, claim the store."""
