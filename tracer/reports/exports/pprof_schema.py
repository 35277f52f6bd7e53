"""Builds the part of pprof's profile.proto that is written, at run time so that no generated code pins protobuf."""

import functools
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_PACKAGE = "perftools.profiles"
# For each message, its fields by number. A star marks one that is repeated.
_MESSAGES = {
    "Profile": {
        1: "sample_type *ValueType",
        2: "sample *Sample",
        3: "mapping *Mapping",
        4: "location *Location",
        5: "function *Function",
        6: "string_table *string",
        9: "time_nanos int64",
        10: "duration_nanos int64",
        11: "period_type ValueType",
        12: "period int64",
        13: "comment *int64",
        14: "default_sample_type int64",
    },
    "ValueType": {1: "type int64", 2: "unit int64"},
    "Sample": {1: "location_id *uint64", 2: "value *int64", 3: "label *Label"},
    "Label": {1: "key int64", 2: "str int64"},
    "Mapping": {
        1: "id uint64",
        5: "filename int64",
        7: "has_functions bool",
        8: "has_filenames bool",
        9: "has_line_numbers bool",
        10: "has_inline_frames bool",
    },
    "Location": {1: "id uint64", 2: "mapping_id uint64", 4: "line *Line"},
    "Line": {1: "function_id uint64", 2: "line int64"},
    "Function": {1: "id uint64", 2: "name int64", 4: "filename int64"},
}


@functools.cache
def profile_class() -> Any:
    codes = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="profile.proto", package=_PACKAGE, syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, declaration in fields.items():
            name, kind = declaration.replace("*", "").split()
            label = codes.LABEL_REPEATED if "*" in declaration else codes.LABEL_OPTIONAL
            field = message.field.add(name=name, number=number, label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = codes.TYPE_MESSAGE, f".{_PACKAGE}.{kind}"
            else:
                field.type = getattr(codes, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{_PACKAGE}.Profile"))
