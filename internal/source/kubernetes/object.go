package kubernetes

import (
	"encoding/base64"
	"fmt"
)

// resource is a kind of object that holds keys.
type resource string

const (
	secrets    resource = "secrets"
	configMaps resource = "configmaps"
)

func (r resource) kind() string {
	if r == secrets {
		return "Secret"
	}
	return "ConfigMap"
}

// object is a Secret or a ConfigMap.
type object struct {
	Kind     string
	Metadata struct{ Namespace, Name, UID, ResourceVersion string }
	// Data is in base64 in a Secret.
	Data       map[string]string
	BinaryData map[string][]byte
}

// String names the object, and keeps its data out of whatever prints it.
func (o *object) String() string {
	return fmt.Sprintf("%s %s/%s", o.Kind, o.Metadata.Namespace, o.Metadata.Name)
}

// value returns nothing for data that is not base64, which the API server never stores.
func (o *object) value(key string) (data []byte, present bool) {
	text, present := o.Data[key]
	switch {
	case !present:
		data, present = o.BinaryData[key]
		return data, present
	case o.Kind != secrets.kind():
		return []byte(text), true
	}
	data, err := base64.StdEncoding.DecodeString(text)
	if err != nil {
		return nil, true
	}
	return data, true
}
