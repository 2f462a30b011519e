from xml.etree import ElementTree

import evolution as ev
from evolution.layer_search.summary import format_result_html


def test_html_escapes_names():
    genome = ev.FixedEdge.chain(ev.layers.Dense(3, name="<b>wide"))
    trial = ev.Trial(7, genome, ev.lower(genome, (2,)), score=0.25)
    html = ElementTree.fromstring(format_result_html({"<i>": "a & </td>"}, ["<u>"], trial, [trial]))
    assert [cell.text for cell in html.iter("td")] == ["a & </td>", "7", "9", "12", "0.25"]
    assert (html.find(".//th").text, html.find(".//p").text) == ("<i>", "<u>")
    assert html.find(".//pre").text == str(trial.plan)
