"""Methods for contexts, experts and examples that outgrow memory. docs/methods.md lists them."""
