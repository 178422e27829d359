"""Part segmentation of point clouds with PointNet and PointNet++, on data in the ShapeNet-part layout."""
