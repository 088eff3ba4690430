package source

import (
	"google.golang.org/protobuf/reflect/protoregistry"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/support"
)

// Tables covers the messages that define sources. Being ours, they have no field that is not honoured.
func Tables() []support.Table {
	messages := secretsv1.File_sendling_secrets_v1_source_proto.Messages()
	tables := make([]support.Table, 0, messages.Len())
	for i := range messages.Len() {
		fields := make([]string, messages.Get(i).Fields().Len())
		for j := range fields {
			fields[j] = string(messages.Get(i).Fields().Get(j).Name())
		}
		if found, err := protoregistry.GlobalTypes.FindMessageByName(messages.Get(i).FullName()); err == nil {
			tables = append(tables, support.Honour(found.New().Interface(), fields...))
		}
	}
	return tables
}
