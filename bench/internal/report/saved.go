package report

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
)

// Load reads saved results, which are a line of JSON each. A file that does not exist has none.
func Load(path string) (results []Result, err error) {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for decoder := json.NewDecoder(bytes.NewReader(text)); err == nil && decoder.More(); {
		var result Result
		if err = decoder.Decode(&result); err == nil {
			results, err = append(results, result), result.check()
		}
	}
	if err != nil {
		return nil, fmt.Errorf("the results in %s: %w", path, err)
	}
	return results, nil
}

// Save puts a result into a file, in place of an earlier one for its row.
func Save(path string, result Result) error {
	results, err := Load(path)
	if err != nil {
		return err
	}
	if i := slices.IndexFunc(results, func(r Result) bool { return r.Row == result.Row }); i >= 0 {
		results[i] = result
	} else {
		results = append(results, result)
	}
	var text bytes.Buffer
	for _, r := range results {
		if err := json.NewEncoder(&text).Encode(r); err != nil {
			return err
		}
	}
	return os.WriteFile(path, text.Bytes(), 0o644)
}

func (r Result) check() error {
	subject, found := r.subject()
	if !found || len(subject.Values) == 0 || slices.ContainsFunc(r.Series, func(s Series) bool { return len(s.Values) != len(subject.Values) }) {
		return fmt.Errorf("row %q lacks a figure for some contender or round; remove its line, and measure it again", r.Row)
	}
	return nil
}
