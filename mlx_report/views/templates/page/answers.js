// Filters each run's table of answers, by result and by group.

// Shows the rows that pass a form's filter, and says how many they are.
function renderAnswers(form) {
  const card = form.closest("details");
  const { result, group } = form.elements;
  const saved = state.answerFilters[card.id];
  if (saved) result.value = saved.result;
  if (saved && group) group.selectedIndex = Math.max([...group.options].findLastIndex((option) => option.text === saved.group), 0);
  const matches = (menu, value) => !menu?.value || menu.value === value;
  const rows = all("[data-result]", card);
  for (const row of rows) row.hidden = !matches(result, row.dataset.result) || !matches(group, row.dataset.group);
  form.querySelector("[role=status]").textContent = `${formatInteger(rows.filter((row) => !row.hidden).length)} listed`;
}

on(".answer-filter", "change", (form) => {
  const { result, group } = form.elements;
  const filter = { result: result.value, group: group?.value ? group.selectedOptions[0].text : null };
  return { answerFilters: { ...state.answerFilters, [form.closest("details").id]: filter } };
});
