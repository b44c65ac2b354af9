"""Reading fused models back: `explain`, `unfuse`, and regions as formulas."""
