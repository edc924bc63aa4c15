import numpy as np

from yolonsa.reporting.drawing import draw_boxes, draw_outlines, get_class_colour

BLANK = np.zeros((100, 200, 3), np.uint8)


def draw_named_box(name):
    return draw_boxes(BLANK, [[20, 40, 120, 80]], [0], [name], [0.5])


def test_draws_an_outline_on_a_copy():
    annotated = draw_named_box("car")
    assert tuple(annotated[80, 70]) == tuple(annotated[60, 20]) == get_class_colour(0)
    assert not annotated[45:75, 25:115].any() and not BLANK.any()
    assert np.array_equal(draw_boxes(BLANK, np.zeros((0, 4)), [], ["car"]), BLANK)


def test_non_latin_names_have_distinct_glyphs():
    assert len({draw_named_box(name).tobytes() for name in ["каска", "шапка", "κράνη", "?????", "class 0"]}) == 5


def test_name_without_a_font_is_drawn_as_its_index():
    assert np.array_equal(draw_named_box("\U0010fffd"), draw_named_box("class 0"))


def test_label_stays_inside_a_small_image():
    assert draw_boxes(BLANK[:8, :8], [[-5, 20, 30, 40]], [0], ["a long name"]).any()


def test_outlines_cover_no_pixel_of_the_box():
    annotated = draw_outlines(BLANK, [[20, 40, 24, 44]], [(1, 2, 3)])
    assert not annotated[40:44, 20:24].any() and (annotated == (1, 2, 3)).all(2).sum() == 6 * 6 - 4 * 4
