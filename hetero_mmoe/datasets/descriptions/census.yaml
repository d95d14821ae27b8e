# Census-Income, KDD (US Census Bureau, through the UCI repository), with the MMoE paper's tasks.
# Education and marital status give labels, so they are not features. Nor is the sampling weight.
impressions:
  path: census-income.data*
  columns: &columns [
    age, class_of_worker, industry_code, occupation_code, education, wage_per_hour, enrolled,
    marital_status, major_industry, major_occupation, race, hispanic_origin, sex, union_member,
    unemployment_reason, employment_status, capital_gains, capital_losses, dividends, tax_filer_status,
    previous_region, previous_state, household_status, household_summary, instance_weight, moved_msa,
    moved_region, moved_within_region, same_house_last_year, previous_sunbelt, employer_size,
    family_under_18, father_country, mother_country, birth_country, citizenship, self_employed,
    veterans_questionnaire, veterans_benefits, weeks_worked, year, income]
features: {
  age: number, class_of_worker: id, industry_code: id, occupation_code: id, wage_per_hour: number,
  enrolled: id, major_industry: id, major_occupation: id, race: id, hispanic_origin: id, sex: id,
  union_member: id, unemployment_reason: id, employment_status: id, capital_gains: number,
  capital_losses: number, dividends: number, tax_filer_status: id, previous_region: id, previous_state: id,
  household_status: id, household_summary: id, moved_msa: id, moved_region: id, moved_within_region: id,
  same_house_last_year: id, previous_sunbelt: id, employer_size: number, family_under_18: id,
  father_country: id, mother_country: id, birth_country: id, citizenship: id, self_employed: id,
  veterans_questionnaire: id, veterans_benefits: id, weeks_worked: number, year: id}
tasks:
  income: {label: income, positive: "50000+."}
  never_married: {label: marital_status, positive: Never married}
  degree:
    label: education
    positive:
      - Associates degree-academic program
      - Associates degree-occup /vocational
      - Bachelors degree(BA AB BS)
      - Masters degree(MA MS MEng MEd MSW MBA)
      - Prof school degree (MD DDS DVM LLB JD)
      - Doctorate degree(PhD EdD)
split:  # one file for both is halved at random
  valid: &test {path: census-income.test*, columns: *columns}
  test: *test
