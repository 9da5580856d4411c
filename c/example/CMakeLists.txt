cmake_minimum_required(VERSION 3.16)
project(average C)

find_package(PkgConfig REQUIRED)
pkg_check_modules(tierce REQUIRED IMPORTED_TARGET tierce)

add_executable(average average.c)
target_link_libraries(average PRIVATE PkgConfig::tierce)
