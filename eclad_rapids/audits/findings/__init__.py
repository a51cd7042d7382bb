"""The rules that turn an audit's measurements into findings. Nothing here runs the model."""
