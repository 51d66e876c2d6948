"""The part of sensor_msgs_py that the nodes use, for machines without a ROS distribution."""
