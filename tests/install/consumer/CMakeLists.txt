cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

find_package(pipewright REQUIRED)
add_executable(quickstart quickstart.cc)
target_link_libraries(quickstart PRIVATE pipewright::pipewright)
