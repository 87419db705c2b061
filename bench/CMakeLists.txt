add_subdirectory(race)
add_subdirectory(parts)
