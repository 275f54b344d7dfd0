description: Creates the table that "restart" lacks.
tasks:
  - name: create
    sql: CREATE TABLE IF NOT EXISTS ssis_departments (name text)
