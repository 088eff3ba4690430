package format

import (
	"regexp"
	"strconv"
	"strings"
	"time"
)

// timeLayout is a compiled strftime pattern.
type timeLayout struct {
	zone   *time.Location
	pieces []timePiece
}

// timePiece is literal text followed by at most one conversion.
type timePiece struct {
	literal string
	// goLayout is for package time.
	goLayout string
	// digits is the length of a fraction of a second.
	digits int
	epoch  bool
}

func timeCommand(zone *time.Location, when func(Input) time.Time) func(call) reader {
	return func(c call) reader {
		layout := compileTimeLayout(c, zone)
		return func(in Input) value { return instant(when(in), layout) }
	}
}

var conversionSyntax = regexp.MustCompile(`^%(?:E?[1-9*]?f|E[1-9*]S|Ez|.?)`)

func compileTimeLayout(c call, zone *time.Location) *timeLayout {
	layout := &timeLayout{zone: zone}
	if c.argument == "" {
		layout.pieces = []timePiece{{goLayout: "2006-01-02T15:04:05.000Z07:00"}}
	}
	for rest := c.argument; rest != ""; {
		percent := strings.IndexByte(rest, '%')
		if percent < 0 {
			layout.pieces = append(layout.pieces, timePiece{literal: rest})
			break
		}
		conversion := conversionSyntax.FindString(rest[percent:])
		piece, ok := compileConversion(conversion[1:])
		if !ok {
			c.fail("has the unsupported conversion "+strconv.Quote(conversion), "use ones such as %Y-%m-%dT%H:%M:%S.%3f%z or %s")
		}
		piece.literal = rest[:percent] + piece.literal
		layout.pieces = append(layout.pieces, piece)
		rest = rest[percent+len(conversion):]
	}
	return layout
}

func compileConversion(name string) (piece timePiece, ok bool) {
	digits := 9
	if i := strings.IndexAny(name, "123456789"); i >= 0 {
		digits = int(name[i] - '0')
	}
	switch {
	case name == "%":
		return timePiece{literal: "%"}, true
	case name == "s":
		return timePiece{epoch: true}, true
	case strings.HasSuffix(name, "f"):
		return timePiece{digits: digits}, true
	case name == "E*S":
		return timePiece{goLayout: "05.999999999"}, true
	case len(name) > 1 && strings.HasSuffix(name, "S"):
		return timePiece{goLayout: "05." + strings.Repeat("0", digits)}, true
	}
	piece.goLayout, ok = map[string]string{
		"Y": "2006", "y": "06", "m": "01", "d": "02", "e": "_2", "j": "002",
		"b": "Jan", "h": "Jan", "B": "January", "a": "Mon", "A": "Monday",
		"H": "15", "I": "03", "M": "04", "S": "05", "p": "PM",
		"z": "-0700", "Ez": "-07:00", "Z": "MST",
		"F": time.DateOnly, "T": time.TimeOnly, "X": time.TimeOnly, "R": "15:04", "r": "03:04:05 PM",
		"D": "01/02/06", "x": "01/02/06", "c": time.ANSIC,
	}[name]
	return piece, ok
}

func (l *timeLayout) append(dst []byte, t time.Time) []byte {
	t = t.In(l.zone)
	for i := range l.pieces {
		piece := &l.pieces[i]
		dst = append(dst, piece.literal...)
		switch {
		case piece.goLayout != "":
			dst = t.AppendFormat(dst, piece.goLayout)
		case piece.epoch:
			dst = strconv.AppendInt(dst, t.Unix(), 10)
		default:
			for unit, n := int(1e8), 0; n < piece.digits; unit, n = unit/10, n+1 {
				dst = append(dst, byte('0'+t.Nanosecond()/unit%10))
			}
		}
	}
	return dst
}
