package discovered

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/xds"
)

func TestMembersAfterAnUpdate(t *testing.T) {
	for _, tt := range []struct {
		name, changed, removed string
		want                   string
		wantChanged, wantErr   bool
	}{
		{name: "unchanged", changed: "a=1 b=2", want: "1 2"},
		{name: "replaced and added", changed: "a=3 c=4", want: "3 2 4", wantChanged: true},
		{name: "values swapped", changed: "a=2 b=1", want: "2 1", wantChanged: true},
		{name: "removed", removed: "a unknown", want: "2", wantChanged: true},
		{name: "one refused", changed: "a=bad b=3", want: "1 3", wantChanged: true, wantErr: true},
		{name: "conflict", changed: "b=1 c=4", want: "1 2", wantErr: true},
		{name: "conflict and removal", changed: "c=1", removed: "b", want: "1", wantChanged: true, wantErr: true},
	} {
		t.Run(tt.name, func(t *testing.T) {
			var live int
			var served string
			admit := func(_ string, msg proto.Message) (string, *compile.Resource, error) {
				value := msg.(*wrapperspb.StringValue).GetValue()
				if value == "bad" {
					return "", nil, errors.New("refused")
				}
				resource := compiletest.NewResource(t)
				live++
				resource.Scope().OnRelease(func() { live-- })
				return value, resource, nil
			}
			serve := func(next members[string]) error {
				values, _ := next.sorted()
				if len(slices.Compact(slices.Sorted(slices.Values(values)))) < len(values) {
					return errors.New("conflict")
				}
				served = strings.Join(values, " ")
				return nil
			}
			held, _, _ := members[string](nil).apply(updateOf("a=1 b=2", ""), admit, serve)
			next, changed, err := held.apply(updateOf(tt.changed, tt.removed), admit, serve)
			values, _ := next.sorted()
			if served != tt.want || strings.Join(values, " ") != tt.want || changed != tt.wantChanged || (err != nil) != tt.wantErr {
				t.Errorf("serving %q, holding %q, changed %t, error %v", served, values, changed, err)
			}
			if live != len(next) {
				t.Errorf("%d resources are live for %d members", live, len(next))
			}
		})
	}
}

// updateOf takes its changes as "name=value name=value".
func updateOf(changed, removed string) xds.Update {
	update := xds.Update{Removed: strings.Fields(removed)}
	for pair := range strings.FieldsSeq(changed) {
		name, value, _ := strings.Cut(pair, "=")
		update.Changed = append(update.Changed, xds.Resource{Name: name, Message: wrapperspb.String(value)})
	}
	return update
}
