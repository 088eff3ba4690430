// Package spelling helps an error to say what the user may have meant.
package spelling

import "strings"

// maxEdits keeps long names, such as those of types, from matching unrelated ones.
const maxEdits = 3

// Nearest returns the candidate that word most likely misspells, ignoring case and
// separators. Among equals the first wins.
func Nearest(word string, candidates []string) (nearest string, ok bool) {
	word = fold(word)
	limit := min(max(len(word)/3, 1), maxEdits)
	for _, candidate := range candidates {
		folded := fold(candidate)
		if max(len(folded)-len(word), len(word)-len(folded)) > limit {
			continue
		}
		if edits := distance(word, folded); edits <= limit {
			nearest, ok, limit = candidate, true, edits-1
		}
	}
	return nearest, ok
}

// Alternatives joins words as "a, b or c".
func Alternatives(words []string) string {
	if len(words) < 2 {
		return strings.Join(words, "")
	}
	last := len(words) - 1
	return strings.Join(words[:last], ", ") + " or " + words[last]
}

func fold(word string) string {
	return strings.Map(func(r rune) rune {
		if r == '_' || r == '-' || r == ' ' {
			return -1
		}
		return r
	}, strings.ToLower(word))
}

// distance counts insertions, deletions, replacements and swaps of neighbours.
func distance(a, b string) int {
	older, previous, row := make([]int, len(b)+1), make([]int, len(b)+1), make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		older, previous, row = previous, row, older
		row[0] = i + 1
		for j := range len(b) {
			replace := previous[j]
			if a[i] != b[j] {
				replace++
			}
			row[j+1] = min(replace, previous[j+1]+1, row[j]+1)
			if i > 0 && j > 0 && a[i] == b[j-1] && a[i-1] == b[j] {
				row[j+1] = min(row[j+1], older[j-1]+1)
			}
		}
	}
	return row[len(b)]
}
