from pointcloud2 import read_points

__all__ = ["read_points"]
