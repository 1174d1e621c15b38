// Charts and filters of the overview and the consoles. Listeners are registered here, so that the pages need no inline script.
(() => {
  const PALETTE = ["#1596a6", "#e39b2d", "#7c6fd6", "#4fa866", "#d9667f", "#4a8fe0", "#94a3b8"];
  const TONES = { accent: PALETTE[0], warm: PALETTE[1], quiet: PALETTE[6] };
  const FORMATS = {
    usd: new Intl.NumberFormat("en-US", { style: "currency", currency: "USD", maximumFractionDigits: 6 }),
    percent: new Intl.NumberFormat("en-US", { style: "percent", maximumFractionDigits: 1 }),
  };

  function drawChart(canvas) {
    const { labels, series, unit, stacked = false, horizontal = false } = JSON.parse(canvas.dataset.chart);
    const dark = document.documentElement.classList.contains("dark");
    const [color, gridColor] = dark ? ["#9ca3af", "#ffffff14"] : ["#6b7280", "#00000010"];
    const { format } = FORMATS[unit];
    const baseAxis = { stacked, border: { display: false } };
    const labelAxis = { ...baseAxis, grid: { display: false }, ticks: { color, maxRotation: 0, autoSkipPadding: horizontal ? 0 : 16 } };
    const valueAxis = { ...baseAxis, beginAtZero: true, grid: { color: gridColor }, ticks: { color, maxTicksLimit: 6, callback: format } };
    if (unit === "percent") valueAxis.max = 1;
    const datasets = series.map(({ name, values: data, tone }, index) => ({
      label: name, data, backgroundColor: TONES[tone] ?? PALETTE[index], borderRadius: 2, maxBarThickness: 36,
    }));
    return new Chart(canvas, {
      type: "bar",
      data: { labels, datasets },
      options: {
        animation: false,
        maintainAspectRatio: false,
        indexAxis: horizontal ? "y" : "x",
        interaction: { mode: "index", intersect: false, axis: horizontal ? "y" : "x" },
        scales: horizontal ? { x: valueAxis, y: labelAxis } : { x: labelAxis, y: valueAxis },
        plugins: {
          legend: { display: stacked || series.length > 1, position: "bottom", labels: { color, boxWidth: 10, boxHeight: 10 } },
          tooltip: { callbacks: { label: ({ dataset, raw }) => `${dataset.label}: ${raw === null ? "no calls" : format(raw)}` } },
        },
      },
    });
  }

  let charts = [];
  function drawCharts() {
    charts.forEach((chart) => chart.destroy());
    charts = [...document.querySelectorAll("canvas[data-chart]")].map(drawChart);
  }

  Chart.defaults.font.family = getComputedStyle(document.body).fontFamily;
  drawCharts();
  document.fonts.ready.then(drawCharts);
  new MutationObserver(drawCharts).observe(document.documentElement, { attributeFilter: ["class"] });
  document.addEventListener("htmx:after:settle", ({ target }) => target.id === "report" && drawCharts());

  // Reload the page on history navigation, so that its charts are redrawn.
  htmx.config.history = "reload";

  // Omit empty filters from the URL.
  document.addEventListener("htmx:config:request", ({ detail }) => {
    const { body } = detail.ctx.request;
    for (const [name, value] of [...body]) if (value === "") body.delete(name);
  });

  watchResponses(".kn-reports", (failed, response) => {
    // The session has expired. Reloading redirects to the login page.
    if (response?.redirected) location.reload();
    else document.getElementById("report-failed").hidden = !failed;
  });
})();
