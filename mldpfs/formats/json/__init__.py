"""JSON, JSON Lines and COCO."""
