cmake_minimum_required(VERSION 3.20)
project(lifelong_depth_ros)

find_package(ament_cmake REQUIRED)
find_package(ament_cmake_python REQUIRED)
find_package(rosidl_default_generators REQUIRED)
find_package(action_msgs REQUIRED)
find_package(std_msgs REQUIRED)

file(GLOB interfaces RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS
  msg/*.msg srv/*.srv action/*.action)
rosidl_generate_interfaces(${PROJECT_NAME} ${interfaces} DEPENDENCIES action_msgs std_msgs)

# rosidl has installed a Python package of this name, so ament_python_install_package would clash.
ament_get_python_install_dir(python_dir)
install(DIRECTORY ${PROJECT_NAME}/ DESTINATION ${python_dir}/${PROJECT_NAME}
  PATTERN __pycache__ EXCLUDE
  PATTERN "*/${PROJECT_NAME}/__init__.py" EXCLUDE)
install(DIRECTORY launch config DESTINATION share/${PROJECT_NAME} PATTERN __pycache__ EXCLUDE)

# The programs run on the Python that built the messages, which may be a virtual environment's.
find_package(Python3 REQUIRED COMPONENTS Interpreter)
function(install_program name module destination)
  set(script ${CMAKE_CURRENT_BINARY_DIR}/programs/${name})
  file(GENERATE OUTPUT ${script} CONTENT "#!${Python3_EXECUTABLE}
from ${PROJECT_NAME}.${module} import main

raise SystemExit(main())
" FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
  install(PROGRAMS ${script} DESTINATION ${destination})
endfunction()
install_program(depth_node nodes.depth_node lib/${PROJECT_NAME})
install_program(learner_node nodes.learner_node lib/${PROJECT_NAME})
install_program(replay_node nodes.replay_node lib/${PROJECT_NAME})
install_program(lifelong-depth cli.main bin)

ament_export_dependencies(rosidl_default_runtime)
ament_package()
