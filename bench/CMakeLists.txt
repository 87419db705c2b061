add_subdirectory(race)
