"""What tests share: ways to call the product, a tiny model, and the scripts that users write."""
