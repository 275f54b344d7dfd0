# enlist run restart --id first       fails, since there is no table of departments
# enlist run restart_mend             creates it
# enlist run restart --id first       goes on: two employees, not four, and the departments
description: A package with no transaction, which resumes from its checkpoints.
transaction: supported
tasks:
  - name: rebuild
    sql: |
      DROP TABLE IF EXISTS ssis_employees, ssis_departments;
      CREATE TABLE ssis_employees (name text)
  - name: employees
    sql: INSERT INTO ssis_employees VALUES ('clerk'), ('driver')
  - name: departments
    sql: INSERT INTO ssis_departments VALUES ('sales'), ('transport')
