package logging

import (
	"bytes"
	"encoding/json"
	"fmt"
	"log/slog"
	"os"
	"path"
	"regexp"
	"runtime"
	"strconv"
	"strings"
)

// DefaultFormat is Envoy's without the thread and the source line.
const DefaultFormat = "[%Y-%m-%d %T.%e][%l][%n] %v"

// Format lays out a line of the log.
type Format []piece

// piece appends one part of a line.
type piece func(line []byte, e *entry) []byte

// entry is a record with its attributes written out.
type entry struct {
	slog.Record
	fields
}

// ParseFormat reads a pattern in the syntax of spdlog, which Envoy's --log-format takes.
func ParseFormat(pattern string) (Format, error) {
	var format Format
	tokens := regexp.MustCompile(`(?s)%(?:([-=]?)(\d{1,2})(!?))?(.?)|[^%]+`)
	for _, token := range tokens.FindAllStringSubmatch(pattern, -1) {
		whole, align, digits, truncate, flag := token[0], token[1], token[2], token[3] != "", token[4]
		next := literal(whole)
		if whole[0] == '%' {
			if next = flagPiece(flag); next == nil {
				return nil, fmt.Errorf("%q is not a flag of the log format; use those in docs/operation.md, or %%%% for a percent sign", whole)
			}
		}
		if width, _ := strconv.Atoi(digits); width > 0 {
			next = padded(next, align, width, truncate)
		}
		format = append(format, next)
	}
	return format, nil
}

func (f Format) append(line []byte, e *entry) []byte {
	for _, next := range f {
		line = next(line, e)
	}
	return append(line, '\n')
}

func flagPiece(flag string) piece {
	switch flag {
	case "v", "_":
		return func(line []byte, e *entry) []byte { return append(appendEscaped(line, e.Message), e.text...) }
	case "j", "+":
		return func(line []byte, e *entry) []byte { return appendJSONEscaped(line, e.Message+string(e.text)) }
	case "n":
		return func(line []byte, e *entry) []byte { return appendEscaped(line, e.component) }
	case "l":
		return text(func(e *entry) string { return levelName(e.Level) })
	case "L":
		return text(func(e *entry) string { return strings.ToUpper(levelName(e.Level)[:1]) })
	case "t", "P":
		// A goroutine keeps to no thread, and JSON formats need a number here.
		return literal(strconv.Itoa(os.Getpid()))
	case "%":
		return literal("%")
	case "^", "$", "*":
		// There are no colours, and no tags apart from the message.
		return literal("")
	case "g", "s", "#", "@", "!":
		return text(func(e *entry) string { return source(flag, e.PC) })
	}
	return timePiece(flag)
}

func timePiece(flag string) piece {
	switch flag {
	case "e", "f", "F":
		digits := 3 * (1 + strings.Index("efF", flag))
		return text(func(e *entry) string { return strconv.Itoa(1e9 + e.Time.Nanosecond())[1 : 1+digits] })
	case "E":
		return text(func(e *entry) string { return strconv.FormatInt(e.Time.Unix(), 10) })
	}
	layout, ok := map[string]string{
		"Y": "2006", "C": "06", "m": "01", "d": "02", "D": "01/02/06", "x": "01/02/06",
		"a": "Mon", "A": "Monday", "b": "Jan", "h": "Jan", "B": "January", "c": "Mon Jan 2 15:04:05 2006",
		"H": "15", "I": "03", "M": "04", "S": "05", "p": "PM", "z": "-07:00",
		"T": "15:04:05", "X": "15:04:05", "R": "15:04", "r": "03:04:05 PM",
	}[flag]
	if !ok {
		return nil
	}
	return func(line []byte, e *entry) []byte { return e.Time.AppendFormat(line, layout) }
}

func source(flag string, pc uintptr) string {
	frame, _ := runtime.CallersFrames([]uintptr{pc}).Next()
	file := path.Join(path.Base(path.Dir(frame.File)), path.Base(frame.File))
	switch flag {
	case "g":
		return file
	case "s":
		return path.Base(file)
	case "#":
		return strconv.Itoa(frame.Line)
	case "@":
		return file + ":" + strconv.Itoa(frame.Line)
	}
	return path.Base(frame.Function)
}

func literal(s string) piece { return text(func(*entry) string { return s }) }

func text(of func(*entry) string) piece {
	return func(line []byte, e *entry) []byte { return append(line, of(e)...) }
}

// padded aligns to the right, to the left with "-", or in the centre with "=".
func padded(inner piece, align string, width int, truncate bool) piece {
	return func(line []byte, e *entry) []byte {
		value := inner(nil, e)
		if truncate && len(value) > width {
			value = bytes.ToValidUTF8(value[:width], nil)
		}
		spare := max(width-len(value), 0)
		before := spare
		switch align {
		case "-":
			before = 0
		case "=":
			before = spare / 2
		}
		return fmt.Appendf(line, "%*s%s%*s", before, "", value, spare-before, "")
	}
}

// appendJSONEscaped appends the inside of a JSON string.
func appendJSONEscaped(line []byte, s string) []byte {
	quoted, _ := json.Marshal(s) // A string always encodes.
	return append(line, quoted[1:len(quoted)-1]...)
}
